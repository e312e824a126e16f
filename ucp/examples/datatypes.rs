//! A column of a matrix is packed as it is sent, and scattered into two buffers as it arrives.
//!
//! Run it with `cargo run --example datatypes`. The worker sends to itself.

use ucp::{Context, EXACT, Generic, Pack, Result, Unpack, Vectored};

const SIDE: usize = 100;

/// One column of a matrix that is stored row by row.
struct Column<M> {
    matrix: M,
    index: usize,
}

impl Pack for Column<&[[u8; SIDE]]> {
    fn packed_len(&self) -> usize {
        self.matrix.len()
    }

    fn pack(&mut self, offset: usize, target: &mut [u8]) -> Result<usize> {
        let pairs = target.iter_mut().zip(&self.matrix[offset..]);
        Ok(pairs.map(|(byte, row)| *byte = row[self.index]).count())
    }
}

impl Unpack for Column<&mut [[u8; SIDE]]> {
    fn capacity(&self) -> usize {
        self.matrix.len()
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.matrix[offset..].iter_mut().zip(bytes).for_each(|(row, &byte)| row[self.index] = byte);
        Ok(())
    }
}

fn main() -> Result<()> {
    let worker = Context::new()?.worker()?;
    let endpoint = worker.endpoint(&worker.address()?)?;
    let mut matrix: Vec<_> = (0..SIDE as u8).map(|row| [row; SIDE]).collect();

    let (mut top, mut bottom) = ([0; 10], [0; SIDE - 10]);
    worker.scope(|scope| {
        worker.recv(1, EXACT, Vectored::new([&mut top[..], &mut bottom[..]])).start_in(scope);
        endpoint.send(1, Generic::new(Column { matrix: &matrix[..], index: 7 })).wait()
    })?;
    assert_eq!((top[9], bottom[0]), (9, 10));

    // And back the other way, with the parts swapped.
    worker.scope(|scope| {
        endpoint.send(2, Vectored::new([&bottom[..], &top[..]])).start_in(scope);
        worker.recv(2, EXACT, Generic::new(Column { matrix: &mut matrix[..], index: 7 })).wait()
    })?;
    assert_eq!((matrix[0][7], matrix[0][8], matrix[SIDE - 1][7]), (10, 0, 9));
    println!("column 7 now starts with {}", matrix[0][7]);
    Ok(())
}
