# `make docs` builds the manual into build/docs/html, and fails on a broken link or anchor. It compiles nothing.
.PHONY: docs docs-packages

docs: build/docs/installed
	doxygen docs/site/Doxyfile
	rm -rf build/docs/html
	build/docs/venv/bin/sphinx-build --quiet --fresh-env --fail-on-warning --conf-dir docs/site \
	  --doctree-dir build/docs/doctrees . build/docs/html
	cp build/docs/html/README.html build/docs/html/index.html
	@echo "The manual is in build/docs/html/index.html"

docs-packages:
	@scripts/install_packages.sh doxygen python3-venv

build/docs/installed: docs/site/requirements.txt | docs-packages
	$(or $(PYTHON),python3) -m venv build/docs/venv
	build/docs/venv/bin/pip install --quiet --disable-pip-version-check --requirement docs/site/requirements.txt
	@touch $@
