"""The folder that `tfra-compat run` puts on PYTHONPATH. It must hold only `sitecustomize`."""
