"""The work schedule that the GPU backends share."""
