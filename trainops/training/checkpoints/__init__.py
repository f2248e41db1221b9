"""A model and its optimisers in; a folder that any number of ranks can load out, and back.

The folder is one that torch.distributed.checkpoint reads. Its `.metadata` points into one
subfolder of data, and is replaced in one step when the next subfolder is complete. Its keys:

    model.NAME                       the state dict; a head's tensors have all its classes
    optimizers.I.state.J.NAME        optimiser I's state for its parameter J
    optimizers.I.param_groups, extra pickled, each in a tuple of one
    trainops_checkpoint_version
"""
