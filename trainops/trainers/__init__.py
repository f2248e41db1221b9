"""A model with SyncBN or a sharded head in; Lightning, Accelerate or Transformers training it as
one process would out. Each module here imports its trainer, and nothing else imports them.
"""
