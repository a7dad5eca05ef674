"""From a position in a run to a batch on the device: sample order, crops, packing and the loader."""
