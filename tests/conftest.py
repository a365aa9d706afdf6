import gc
import importlib.util
import os

from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers already fill the cores.
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"

gc.disable()  # Until the imports are done. Each pass over their objects takes up to a second.


def pytest_collection(session):
    """Not at import, since xdist's controller would wait for torch and never use it."""
    session.config.pluginmanager.import_plugin("support.fixtures")


def pytest_collection_finish():
    gc.freeze()
    gc.enable()


# `./run vllm-test` runs these, in an environment of their own.
collect_ignore = [] if importlib.util.find_spec("plain_cpu_plugin") else ["plugin"]
# `./run llama-cpp` runs these, with the converter from llama.cpp's source.
collect_ignore += [] if "LLAMA_CPP_SOURCE" in os.environ else ["llama_engine"]
