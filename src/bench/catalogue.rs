//! The workloads: their names, their files and their units.

use clap::ValueEnum;
use serde::Serialize;

use super::{Arguments, LARGE_BLOCK_BYTES};

pub const RANDOM_BLOCK_BYTES: u64 = 4 * 1024;
/// The size of a small file: about the mean of an ImageNet picture.
const SMALL_FILE_BYTES: u64 = 110 * 1024;
const MIB: u64 = 1 << 20;

/// In the order in which they run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Workload {
    /// Write a large file in 1 MiB blocks; the time includes its commit
    Write,
    /// Read the large file in 1 MiB blocks
    Read,
    /// Read 4 KiB blocks of the large file at random
    RandomRead,
    /// Create, write, sync and close files of 110 KiB
    SmallWrite,
    /// Open, read and close those files
    SmallRead,
    /// Create and close files in one directory, which are empty unless --file-size is given
    Create,
    /// Look up those files at random, with their attributes
    Stat,
    /// List their directory, with attributes
    List,
    /// Remove them
    Remove,
    /// Train UNet3D: read files of 147 MB
    Unet3d,
    /// Train ResNet-50: read samples of 115 KB from files of 143 MB
    Resnet50,
    /// Train CosmoFlow: read files of 2.8 MB
    Cosmoflow,
    /// Train RetinaNet: read files of 323 KB
    Retinanet,
    /// Write and sync a file for each of several ranks at once
    Checkpoint,
}

/// A directory of files of one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FileSet {
    pub name: &'static str,
    pub count: u64,
    pub file_bytes: u64,
}

/// The shape of one of MLPerf Storage's training jobs.
pub struct Model {
    file_bytes: u64,
    pub read_bytes: u64,
    pub gpu: &'static str,
    /// The bytes a second that one GPU consumes if it never waits.
    bytes_per_second: f64,
    /// The share of the time for which the GPUs must be busy to pass the benchmark.
    pub busy_share: f64,
}

impl Model {
    pub fn gpus_fed_by(&self, bytes_per_second: f64) -> f64 {
        bytes_per_second / (self.bytes_per_second * self.busy_share)
    }
}

impl Workload {
    pub fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    pub fn runs_unasked(self) -> bool {
        self <= Self::Remove
    }

    pub fn model(self) -> Option<Model> {
        let (file_bytes, read_bytes, gpu, bytes_per_second, busy_share) = match self {
            Self::Unet3d => (147_000_000, LARGE_BLOCK_BYTES, "H100", 3.18e9, 0.9),
            Self::Resnet50 => (143_000_000, 115_000, "H100", 205e6, 0.9),
            Self::Cosmoflow => (2_800_000, LARGE_BLOCK_BYTES, "H100", 808e6, 0.7),
            Self::Retinanet => (323_000, LARGE_BLOCK_BYTES, "B200", 505.0 * 323e3, 0.85),
            _ => return None,
        };
        Some(Model { file_bytes, read_bytes, gpu, bytes_per_second, busy_share })
    }

    pub fn files(self, arguments: &Arguments) -> FileSet {
        let Arguments { size, small_files, files, file_size, ranks, .. } = *arguments;
        let training = |name| {
            let file_bytes = self.model().map_or(size, |model| model.file_bytes);
            (name, (size / file_bytes).max(1), file_bytes)
        };
        let (name, count, file_bytes) = match self {
            Self::Write | Self::Read | Self::RandomRead => ("large", 1, size),
            Self::SmallWrite | Self::SmallRead => ("small", small_files, SMALL_FILE_BYTES),
            Self::Create | Self::Stat | Self::List | Self::Remove => {
                (if file_size == 0 { "empty" } else { "files" }, files, file_size)
            }
            Self::Unet3d => training("unet3d"),
            Self::Resnet50 => training("resnet50"),
            Self::Cosmoflow => training("cosmoflow"),
            Self::Retinanet => training("retinanet"),
            Self::Checkpoint => ("checkpoint", ranks, size.div_ceil(ranks)),
        };
        FileSet { name, count, file_bytes }
    }

    pub fn makes_its_files(self) -> bool {
        matches!(self, Self::Write | Self::SmallWrite | Self::Create | Self::Checkpoint)
    }

    pub fn depth(self, arguments: &Arguments) -> u64 {
        let usual = match self {
            Self::Write | Self::Read | Self::Unet3d | Self::Resnet50 | Self::Cosmoflow => 16,
            // An operation is a whole listing; a few at once keep both sides busy.
            Self::List => 4,
            Self::Checkpoint => arguments.ranks * 4,
            _ => 64,
        };
        arguments.depth.unwrap_or(usual.max(arguments.clients))
    }

    /// The unit of the rate, and how much of a tally's work makes one.
    pub fn unit(self, files: FileSet) -> (&'static str, u64) {
        match self {
            Self::Write | Self::Read | Self::Checkpoint | Self::Unet3d | Self::Resnet50 | Self::Cosmoflow => {
                ("MiB", MIB)
            }
            Self::RandomRead => ("reads", RANDOM_BLOCK_BYTES),
            Self::List => ("entries", 1),
            Self::SmallWrite | Self::SmallRead | Self::Retinanet | Self::Create => {
                ("files", files.file_bytes.max(1))
            }
            Self::Stat | Self::Remove => ("files", 1),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_fed_once_it_is_busy_for_long_enough() {
        let fed =
            |workload: Workload, rate| (workload.model().unwrap().gpus_fed_by(rate) * 1e3).round() / 1e3;
        assert_eq!(fed(Workload::Unet3d, 28.62e9), 10.0);
        assert_eq!(fed(Workload::Cosmoflow, 808e6), 1.429);
        assert_eq!(fed(Workload::Retinanet, 429.25 * 323e3), 1.0);
    }
}
