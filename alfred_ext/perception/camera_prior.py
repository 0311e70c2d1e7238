"""The camera's geometry as a prior for depth. ALFRED's camera has a fixed height, and faces along an axis."""

import torch
from torch import Tensor, nn

from alfred_ext.worlds.grid import HORIZON_STEP, MAX_PITCH, MIN_PITCH
from alfred_ext.worlds.replica.geometry import FOCAL_LENGTH

PITCH_COUNT = (MAX_PITCH - MIN_PITCH) // HORIZON_STEP + 1
_PLANE_COUNT, _MIN_RAY_COMPONENT, _PITCH_CHANNELS = 4, 0.15, 16


def compute_plane_depths(pitches: Tensor, size: int) -> Tensor:
    """Return the log depth of four planes at 1 m from the camera, [frames, size, size, 4].

    The planes are parallel to the image, the floor, the wall ahead and the side walls. `pitches` are in
    degrees below the horizon. A ray that is almost parallel to a plane gets a finite value.
    """
    offsets = ((torch.arange(size, device=pitches.device) + 0.5) / size - 0.5) / FOCAL_LENGTH
    angles, rows = pitches.float().deg2rad()[:, None, None], offsets[:, None]
    down, ahead = angles.sin() + rows * angles.cos(), angles.cos() - rows * angles.sin()
    components = torch.broadcast_tensors(torch.ones_like(rows), down, ahead, offsets.abs())
    return -torch.stack(components, 3).clamp(min=_MIN_RAY_COMPONENT).log()


def get_pitch_indices(pitches: Tensor) -> Tensor:
    return ((pitches.long() - MIN_PITCH) // HORIZON_STEP).clamp(0, PITCH_COUNT - 1)


class CameraPrior(nn.Module):
    def __init__(self, token_count: int, channel_counts: list[int]) -> None:
        """`channel_counts` are those of the tokens, and then of each decoder stage."""
        super().__init__()
        self.pitch_head = nn.Sequential(
            nn.Linear(channel_counts[0], _PITCH_CHANNELS),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(token_count * _PITCH_CHANNELS, PITCH_COUNT),
        )
        self.embeddings = nn.ModuleList(nn.Linear(_PLANE_COUNT, count) for count in channel_counts[:-1])
        self.depth_head = nn.Linear(channel_counts[-1], 2 * _PLANE_COUNT)
        nn.init.zeros_(self.depth_head.weight)

    def add_embedding(self, level: int, features: Tensor, pitches: Tensor) -> Tensor:
        """Add each pixel's geometry to `features`, [frames, channels, size, size]."""
        geometry = compute_plane_depths(pitches, features.shape[2])
        geometry[..., 0] = pitches[:, None, None] / MAX_PITCH
        return features + self.embeddings[level](geometry).permute(0, 3, 1, 2).to(features.dtype)

    def decode_depth(self, pixels: Tensor, pitches: Tensor) -> Tensor:
        """Return log depth as a mixture over the planes. On one plane, the predicted offset is constant."""
        offsets, logits = self.depth_head(pixels).movedim(3, 0).contiguous().chunk(2)
        plane_depths = compute_plane_depths(pitches, pixels.shape[1]).movedim(3, 0)
        return (logits.softmax(0) * (offsets + plane_depths)).sum(0)
