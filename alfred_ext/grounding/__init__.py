"""Learn a visual classifier per word from object descriptions, after Pillai and Matuszek (AAAI 2018).

image directories or pickups -> described objects -> words, positives and negatives -> classifiers -> model
"""
