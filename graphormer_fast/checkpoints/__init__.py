"""Reading and writing checkpoints. Internal: use `from_pretrained` and `save_pretrained`."""

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
# Where a training run keeps its checkpoint.
MODEL_FOLDER = "model"
# In an ensemble's folder: the names of its members' folders.
ENSEMBLE_FILE = "ensemble.json"

# Our entry in config.json and in the weights' metadata.
OWN_KEY = "graphormer_fast"
FORMAT_VERSION = 1
# The atomic numbers that `train` saw: an attribute of the model, and a field under OWN_KEY.
ELEMENTS = "trained_elements"

ATOM_TABLE = "encoder.graph_encoder.graph_node_feature.atom_encoder.weight"

# The attributes under which torch.compile, activation checkpointing and FSDP keep a module.
WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def without_wrappers(path: str) -> str:
    return ".".join(part for part in path.split(".") if part not in WRAPPERS)
