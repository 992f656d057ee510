"""The forms in which tables come. Each gives numbered records of raw cells."""
