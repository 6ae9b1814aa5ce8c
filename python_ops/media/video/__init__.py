"""From a video's bytes to the pixels of its frames.

    container, packets     open the file, and read its packets on one clock
    frame_index, demux     find when each frame is shown, around a segment
    selection, gops        choose the frames, and the clips of packets that they need
    decode, convert        decode the clips, and crop, scale and convert the frames

These decide once a clip. The work on each packet and frame is done by `_core`, compiled from csrc/.
"""
