"""Figures for any study or fit."""
