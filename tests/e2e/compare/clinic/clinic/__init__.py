"""A model of patients, trained where their table is."""
