"""From text to amplitudes: style names, learnable prompts, CLIP, and the projection to amplitudes."""
