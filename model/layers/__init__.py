"""The additions of the AD³I-Net and EuPea papers."""
