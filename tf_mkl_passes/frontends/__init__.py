"""Ways in and out: the decorator and model files. Private."""
