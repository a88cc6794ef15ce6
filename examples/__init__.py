"""A ground classifier for airborne LiDAR: ``demo``, or ``train``, ``classify`` and ``export``."""
