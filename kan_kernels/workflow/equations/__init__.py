"""`solve`: fit any module to the residuals of differential equations."""
