"""What is behind `tfra-compat plan`: a short trial of the user's program, and what it shows.

The command starts the program in `sandbox.py`. There `trial.py` watches its Sessions, and keeps a
`recording.py` of its first training steps. When the program ends, the same process works out the
figures and the proof from that, and leaves them for the command as `findings.py` describes.
"""
