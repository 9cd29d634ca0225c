"""transformers' layers over the ragged cache, for targets and heads alike. All of it is private."""
