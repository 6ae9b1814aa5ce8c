"""The three decoders, as far as a worker runs them. `decoding.load_video` is the way in.

Each is a `protocol.Decoder`. The host's, in `host`, gives pixels. DALI's decoder (`fragment`) and
its reader (`reader_plan`) decode later, in the batch's graph, so here they give what that graph
must be fed. `choice` picks one, and `frame_cache.Cached` wraps whichever that is.
"""
