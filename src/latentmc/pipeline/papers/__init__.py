"""Tables, claims and figures that are specific to the two papers."""
