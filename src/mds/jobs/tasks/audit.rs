//! What `fsck` has counted and found so far.

use fanfs_control::reports::counted;
use fanfs_layout::{FileId, ObjectId};
use fanfs_rt::rng::{HashMap, HashSet};

use crate::schema::{Key, Totals, describe_key};

const FAULTS_SHOWN_MAX: usize = 100;

/// What one run of a transaction has counted and found. It is added to the [`Audit`] once that has ended.
#[derive(Default)]
pub(super) struct Notes {
    /// The inode that each entry names.
    pub names: Vec<FileId>,
    pub references: Vec<ObjectId>,
    /// What each file or subdirectory adds to its directory.
    pub shares: Vec<(FileId, Totals)>,
    pub directories: Vec<FileId>,
    pub faults: Vec<String>,
    pub inodes: u64,
    pub corrected_objects: u64,
    pub corrected_directories: u64,
}

#[derive(Default)]
pub(super) struct Audit {
    names: HashMap<FileId, u32>,
    references: HashMap<ObjectId, u64>,
    gathered: HashMap<FileId, Totals>,
    /// The directories whose entries have yet to be checked.
    directories: Vec<FileId>,
    /// The rows that are damaged, or need one that is.
    unchecked: HashSet<Key>,
    inodes: u64,
    /// The first of the faults.
    faults: Vec<String>,
    fault_count: u64,
    corrected_objects: u64,
    corrected_directories: u64,
}

impl Audit {
    pub fn add(&mut self, notes: Notes) {
        for file in notes.names {
            *self.names.entry(file).or_default() += 1;
        }
        for object in notes.references {
            *self.references.entry(object).or_default() += 1;
        }
        for (directory, share) in notes.shares {
            let sum = self.gathered.entry(directory).or_default();
            *sum = sum.plus(share);
        }
        for fault in notes.faults {
            self.add_fault(fault);
        }
        self.directories.extend(notes.directories);
        self.inodes += notes.inodes;
        self.corrected_objects += notes.corrected_objects;
        self.corrected_directories += notes.corrected_directories;
    }

    pub fn add_fault(&mut self, fault: String) {
        self.fault_count += 1;
        if self.faults.len() < FAULTS_SHOWN_MAX {
            self.faults.push(fault);
        }
    }

    /// Reports a row that could not be checked, once. `why` completes a sentence about its record.
    pub fn pass_over(&mut self, key: &Key, why: &str) {
        if self.unchecked.insert(key.clone()) {
            self.add_fault(format!("The record of {} {why}.", describe_key(key)));
        }
    }

    pub fn take_directories(&mut self) -> Vec<FileId> {
        std::mem::take(&mut self.directories)
    }

    pub fn inodes(&self) -> u64 {
        self.inodes
    }

    /// Gives how many entries name the inode.
    pub fn names_of(&self, file: FileId) -> u32 {
        self.names.get(&file).copied().unwrap_or(0)
    }

    pub fn references_to(&self, object: ObjectId) -> u64 {
        self.references.get(&object).copied().unwrap_or(0)
    }

    /// Gives what the directory's own files and subdirectories add up to.
    pub fn gathered_in(&self, directory: FileId) -> Totals {
        self.gathered.get(&directory).copied().unwrap_or_default()
    }

    pub fn is_faultless(&self) -> bool {
        self.fault_count == 0
    }

    pub fn into_findings(self) -> Vec<String> {
        let (inodes, faults) =
            (counted(self.inodes, "inode", "inodes"), counted(self.fault_count, "fault", "faults"));
        let mut findings = vec![format!("Checked {inodes}, and found {faults}.")];
        findings.extend(self.faults);
        if self.corrected_objects > 0 {
            findings
                .push(format!("Corrected the count of references of {} objects.", self.corrected_objects));
        }
        if self.corrected_directories > 0 {
            let directories = counted(self.corrected_directories, "directory", "directories");
            findings.push(format!("Corrected the totals of {directories}."));
        }
        findings
    }
}
