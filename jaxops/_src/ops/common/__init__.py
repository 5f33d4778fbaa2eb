"""Types, rules and registration helpers that the operators share."""
