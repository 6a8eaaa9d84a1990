"""The device side of a step: its inputs, its forward pass and its sampling. Nothing here waits for the device."""
