"""Finds the origin of a symptom: plans the calls that lead to it, replays them under inspection, and experiments."""
