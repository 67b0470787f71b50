"""From a tape to gradients that are right, and to findings where they are not."""
