"""From text to vectors: checkpoints, tokens, prefix trees and the forward pass."""
