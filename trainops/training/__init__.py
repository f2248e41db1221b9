"""The loop around the ops: a model and its optimiser in; steps and checkpoints that are right
for sharded classes out.
"""
