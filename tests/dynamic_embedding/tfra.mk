# Real TFRA, which the tests compare with. It patches TensorFlow when imported, so it lies in a
# folder that only their subprocess has on its path. It runs on the TensorFlow of $(VENV).

TFRA_ALONE := .venv-tfra-alone

$(TFRA_ALONE)/.has-tfra: benchmarks/requirements-tfra.txt | $(VENV)/.has-dev
	rm -rf $(TFRA_ALONE)
	$(call step,Installing TFRA into $(TFRA_ALONE)) \
	  $(BIN)/python -m pip install --no-deps --target $(TFRA_ALONE) --constraint $< \
	  setuptools tensorflow-recommenders-addons
	touch $@

test-programs: $(TFRA_ALONE)/.has-tfra
