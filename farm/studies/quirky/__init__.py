"""Can a probe recover the truth from a model that was trained to say otherwise?"""
