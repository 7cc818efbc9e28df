"""Runs an unchanged PyTorch module as a chain of the library's units. docs/design.md explains the method.

Only this folder and _engine.py import PyTorch.
"""
