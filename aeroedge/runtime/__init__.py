"""From a frame to detections. Nothing here loads torch unless the torch backend is asked for.

A pipeline is preprocessing, a network and decoding. Code outside this package does not put one together itself:

    detector.Detector    runs an engine folder, on any backend
    cpu.host_detector    runs any other network, between the CPU's preprocessing and decoding
"""
