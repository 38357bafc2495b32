"""The functions behind the commands, the sweep file, and the finding of a sweep's models."""
