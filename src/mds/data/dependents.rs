//! The index of the objects that are still read from an imported source, and each source's totals.
//!
//! It follows the data: an object is listed whatever has become of the names of its files. A store of release 0.1
//! has no such index, and gets it in the background.

use fanfs_control::{Original, Source, Stamp};
use fanfs_layout::ObjectId;
use fanfs_xdr::{xdr_struct, xdr_union};
use xxhash_rust::xxh3::xxh3_64;

use super::{Object, Site};
use crate::error::FsError;
use crate::mover::OBJECTS_PER_TURN;
use crate::tables::{Key, Table, Tables};

xdr_struct! {
    /// A digest that stands for one file of a source.
    #[derive(Copy)]
    pub struct SourceFile(u64);

    /// An object whose bytes are a range of a source's file.
    #[derive(Copy)]
    pub struct Dependent {
        pub file: SourceFile,
        pub object: ObjectId,
    }

    /// What depends on one source. A source on which nothing does has no such row.
    pub struct SourceUsage {
        pub source: Source,
        pub bytes: u64,
        pub objects: u64,
    }
}

xdr_union! {
    /// How far the index covers the objects that were stored before it existed.
    enum Coverage {
        UpTo(ObjectId) = 0,
        Whole = 1,
    }
}

impl SourceFile {
    /// A folder's file keeps this through a rename and any other change of its ctime alone.
    pub fn of(source: &Source, path: &[u8], stamp: &Stamp) -> Self {
        let identity = if let Source::Directory(_) = source { stamp.identity() } else { None };
        Self(xxh3_64(identity.unwrap_or(path)))
    }
}

fn source_number(source: &Source) -> u64 {
    xxh3_64(source.address())
}

fn dependents_key(source: &Source) -> Key {
    Table::Dependent.key().number(source_number(source))
}

fn usages_key() -> Key {
    Table::Source.key().bytes(b"u")
}

fn coverage_key() -> Key {
    Table::Source.key().bytes(b"c")
}

impl Dependent {
    fn of(object: &Object) -> Option<(&Source, Self)> {
        let Original { source, path, stamp, .. } = object.original()?;
        Some((source, Self { file: SourceFile::of(source, path, stamp), object: object.id }))
    }

    fn key(self, source: &Source) -> Key {
        dependents_key(source).number(self.file.0).number(self.object.0)
    }
}

impl Object {
    /// Where its bytes are in an imported source, while it has not left that.
    pub fn original(&self) -> Option<&Original> {
        match &self.remote.as_ref()?.site {
            Site::Source(original) => Some(original),
            Site::Bucket { .. } => None,
        }
    }
}

impl Tables {
    pub fn source_usages(&mut self) -> Result<Vec<SourceUsage>, FsError> {
        self.all(&usages_key())
    }

    pub fn source_usage(&mut self, source: &Source) -> Result<Option<SourceUsage>, FsError> {
        self.get(&usages_key().number(source_number(source)))
    }

    /// The next page of a source's dependents. Those of one file follow each other.
    pub fn dependents(
        &mut self,
        source: &Source,
        after: Option<Dependent>,
    ) -> Result<Vec<Dependent>, FsError> {
        let from = after.map_or(dependents_key(source), |last| last.key(source).bytes(&[0]));
        self.scan(&dependents_key(source), &from, OBJECTS_PER_TURN)
    }

    pub fn dependents_of_file(
        &mut self,
        source: &Source,
        file: SourceFile,
    ) -> Result<Vec<Dependent>, FsError> {
        self.all(&dependents_key(source).number(file.0))
    }

    pub(super) fn index_dependent(
        &mut self,
        old: Option<&Object>,
        new: Option<&Object>,
    ) -> Result<(), FsError> {
        let [was, is] = [old, new].map(|object| Some((Dependent::of(object?)?, object?.length)));
        if was == is {
            return Ok(());
        }
        // An older store's object may not be listed yet.
        if let Some(((source, dependent), length)) = was
            && self.get::<Dependent>(&dependent.key(source))?.is_some()
        {
            self.delete(&dependent.key(source));
            self.count_in_source(source, length, -1)?;
        }
        if let Some(((source, dependent), length)) = is {
            self.put(&dependent.key(source), &dependent);
            self.count_in_source(source, length, 1)?;
        }
        Ok(())
    }

    fn count_in_source(&mut self, source: &Source, length: u64, change: i64) -> Result<(), FsError> {
        let key = usages_key().number(source_number(source));
        let (bytes, objects) = self.source_usage(source)?.map_or((0, 0), |it| (it.bytes, it.objects));
        match (bytes.saturating_add_signed(change * length as i64), objects.saturating_add_signed(change)) {
            (_, 0) => self.delete(&key),
            (bytes, objects) => self.put(&key, &SourceUsage { source: source.clone(), bytes, objects }),
        }
        Ok(())
    }

    /// For a store that has never had an import, whose objects need no look.
    pub fn note_dependents_indexed(&mut self) {
        self.put(&coverage_key(), &Coverage::Whole);
    }

    /// Lists one page of the objects that are older than the index, and says whether there may be more.
    pub fn index_older_dependents(&mut self) -> Result<bool, FsError> {
        let after = match self.get(&coverage_key())? {
            Some(Coverage::Whole) => return Ok(false),
            Some(Coverage::UpTo(last)) => last,
            None if self.has_imports()? => ObjectId::default(),
            None => return Ok(false),
        };
        let objects = self.objects_after(after, OBJECTS_PER_TURN)?;
        for object in &objects {
            if let Some((source, dependent)) = Dependent::of(object)
                && self.get::<Dependent>(&dependent.key(source))?.is_none()
            {
                self.index_dependent(None, Some(object))?;
            }
        }
        // A short page is the last: busy clients would always have added one more object.
        let last = objects.get(OBJECTS_PER_TURN - 1);
        self.put(&coverage_key(), &last.map_or(Coverage::Whole, |last| Coverage::UpTo(last.id)));
        Ok(last.is_some())
    }
}
