"""The search behind `discover`: several sources of formulas, and a judge of them."""
