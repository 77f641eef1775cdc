"""PrOntoQA: ontologies, chains of thought, and the subtasks within them."""
