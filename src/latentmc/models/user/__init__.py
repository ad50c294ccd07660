"""User-defined models: `UserModel`, `StateSpaceModel`, and their proposals and parameter space."""
