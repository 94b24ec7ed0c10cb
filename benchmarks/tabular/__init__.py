"""The estimators beside other learners, on real tables."""
