"""Tables and claims for any study."""
