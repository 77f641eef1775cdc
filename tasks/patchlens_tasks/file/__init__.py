"""The task `file`: from a user's file to records, and from records to examples."""
