"""Programs that each answer one question, and are run by themselves."""
