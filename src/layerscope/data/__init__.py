"""What users give: prompts, tables, corpora, labelled text and public data sets."""
