"""Erasing trees and end users. `eraser.py` has the stages, and `trees.py` the places."""
