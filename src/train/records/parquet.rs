//! Streaming the records of a Parquet file. Columns that have no meaning here are not read.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};

use minijinja::Value;
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::reader::RowIter;
use parquet::record::{Field, Row};
use parquet::schema::types::Type;
use serde::Deserialize;

use super::{FIELDS, FORMS, Fields, Located, Position, Record};
use crate::error::{Result, ensure, error};

/// The rows that are decoded at once.
const ROWS_AHEAD: usize = 64;

/// It ends after the first error.
pub(in crate::train) struct ParquetRecords {
    rows: Option<RowIter<'static>>,
    read: u64,
    count: u64,
}

impl ParquetRecords {
    pub fn new(file: File) -> Result<Self> {
        let reader = attempt(|| SerializedFileReader::new(file))?;
        let metadata = reader.metadata().file_metadata();
        let (schema, count) = (metadata.schema(), metadata.num_rows().max(1).cast_unsigned());
        let columns = attempt(|| Ok(schema.get_fields()))?;
        let mut wanted = columns.to_vec();
        wanted.retain(|column| FIELDS.contains(&column.name()));
        let names = Vec::from_iter(columns.iter().map(|column| column.name()));
        ensure!(!wanted.is_empty(), "it has the columns {names:?}, and a record needs {FORMS}");
        let projection = Type::group_type_builder(schema.name()).with_fields(wanted).build();
        let rows =
            attempt(|| RowIter::from_file_into(Box::new(reader)).project(Some(projection?)))?;
        Ok(Self { rows: Some(rows.with_batch_size(ROWS_AHEAD)), read: 0, count })
    }
}

impl Iterator for ParquetRecords {
    type Item = Located;

    fn next(&mut self) -> Option<Located> {
        let rows = self.rows.as_mut()?;
        let row = attempt(|| rows.next().transpose()).transpose()?;
        let fields =
            |row| Fields::deserialize(object(&row)).map_err(|cause| error!(Invalid, "{cause}"));
        let record = row.and_then(fields).and_then(Record::new);
        self.rows.take_if(|_| record.is_err());
        self.read += 1;
        Some(Located {
            position: Position::Row(self.read),
            record,
            progress: self.read as f64 / self.count as f64,
        })
    }
}

/// The reader meets some kinds of damage with a panic.
fn attempt<T>(read: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(read)) {
        Ok(result) => result.map_err(|cause| error!(BadFile, "{cause}")),
        Err(_) => Err(error!(BadFile, "the Parquet file is damaged")),
    }
}

fn object(row: &Row) -> Value {
    Value::from_pairs(row.get_column_iter().map(|(name, field)| (name, value(field))))
}

fn value(field: &Field) -> Value {
    match field {
        Field::Null => ().into(),
        Field::Bool(flag) => flag.into(),
        Field::Int(number) => number.into(),
        Field::Long(number) => number.into(),
        Field::Float(number) => number.into(),
        Field::Double(number) => number.into(),
        Field::Str(text) => text.into(),
        // Older writers do not mark their texts as such.
        Field::Bytes(bytes) => bytes.as_utf8().map_or_else(|_| bytes.data().into(), Value::from),
        Field::Group(row) => object(row),
        Field::ListInternal(list) => list.elements().iter().map(value).collect(),
        Field::MapInternal(map) => {
            Value::from_pairs(map.entries().iter().map(|(key, entry)| (value(key), value(entry))))
        }
        other => other.to_string().into(),
    }
}
