"""The style and labels that all figures share."""
