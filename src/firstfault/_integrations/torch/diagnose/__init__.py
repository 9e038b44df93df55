"""From a symptom to its origin: plan the calls that lead to it, replay them under inspection, and experiment."""
