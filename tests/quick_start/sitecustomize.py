"""Python runs this at the start of each process of a test that uses the fixture `quick_start`.

The collector would go through the objects of torch and Lightning again and again, while they are
imported and at the exit. Here it sees each once.
"""

import gc

gc.set_threshold(100_000)
gc.callbacks.append(lambda phase, _: phase == "stop" and gc.freeze())
