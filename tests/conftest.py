import os

# A thread that outlives a test's cluster would otherwise start another, open to the network.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
