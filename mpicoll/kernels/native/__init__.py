"""The compiled runtime that the `shm` and `twolevel` backends share."""
