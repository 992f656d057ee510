"""What users give: prompts, tables, corpora and public data sets."""
