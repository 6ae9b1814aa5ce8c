"""Audio files and the audio tracks of videos, decoded to arrays.

`files.read_audio` reads a file, and `track.read_track` a video's track. Whatever FFmpeg decodes for
either goes through `packet_decoder.PacketDecoder`.
"""
