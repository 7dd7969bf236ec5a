//! The exchange as a client of the key-value store that torchrun's agent serves.
//!
//! The store outlives a restart, and agents count restarts differently, so old keys may be anywhere.
//! Each rank therefore asks under a fresh random name, and says under rank 0's that it was answered.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, Write};
use std::net::TcpStream;

use super::rendezvous::{MOST_BYTES, Rendezvous};
use super::socket::Waiting;
use crate::sync::lock;

/// The first byte of each query of PyTorch's `TCPStore`.
const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const CHECK: u8 = 5;
const VALIDATION_NUMBER: u32 = 0x3C85_F7CE;
const PRESENT: u8 = 0;
const NAME_BYTES: usize = 16;

pub(super) fn share(
    rendezvous: &Rendezvous,

    message: &mut [u8],
    waiting: &Waiting,
) -> io::Result<()> {
    let store = Store { stream: waiting.connect(rendezvous)?, token: &rendezvous.token, waiting };
    (&store.stream).write_all(&[&[VALIDATE][..], &VALIDATION_NUMBER.to_ne_bytes()].concat())?;
    let name = format!("{:016x}", RandomState::new().hash_one(std::process::id()));
    match rendezvous.rank {
        0 => answer(&store, &name, rendezvous.size, message),
        rank => ask(&store, &name, rank, message),
    }
}

fn answer(store: &Store<'_>, name: &str, size: usize, message: &[u8]) -> io::Result<()> {
    let mut missing: Vec<usize> = (1..size).collect();
    while !missing.is_empty() {
        lock(&store.waiting.awaited).clone_from(&missing);
        store.waiting.pause()?;
        for rank in std::mem::take(&mut missing) {
            if store.get(&format!("answered/{name}/{rank}"))?.is_some() {
                continue;
            }
            missing.push(rank);
            if let Some(asker) = store.get(&format!("ask/{rank}"))? {
                let key = format!("answer/{}", String::from_utf8_lossy(&asker));
                store.set(&key, &[name.as_bytes(), message].concat())?;
            }
        }
    }
    Ok(())
}

fn ask(store: &Store<'_>, name: &str, rank: usize, message: &mut [u8]) -> io::Result<()> {
    *lock(&store.waiting.awaited) = vec![0];
    store.set(&format!("ask/{rank}"), name.as_bytes())?;
    let answer = loop {
        match store.get(&format!("answer/{name}"))? {
            Some(answer) if answer.len() == NAME_BYTES + message.len() => break answer,
            Some(_) => return Err(io::Error::other("rank 0's message has another length")),
            None => store.waiting.pause()?,
        }
    };
    let (root, rest) = answer.split_at(NAME_BYTES);
    message.copy_from_slice(rest);
    store.set(&format!("answered/{}/{rank}", String::from_utf8_lossy(root)), b"1")?;
    // The store has the key once it answers a later query.
    store.get("").map(drop)
}

struct Store<'a> {
    stream: TcpStream,
    token: &'a str,
    waiting: &'a Waiting,
}

impl Store<'_> {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        (&self.stream).write_all(&[vec![SET], self.key(key), counted(value)].concat())
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        let (key, mut stream) = (self.key(key), &self.stream);
        let (mut status, mut length) = ([0], [0; 8]);
        stream.write_all(&[&[CHECK][..], &1_u64.to_ne_bytes(), &key].concat())?;
        self.waiting.read(stream, &mut status)?;
        if status != [PRESENT] {
            return Ok(None);
        }
        stream.write_all(&[&[GET][..], &key].concat())?;
        self.waiting.read(stream, &mut length)?;
        let length = u64::from_ne_bytes(length);
        if length > (NAME_BYTES + MOST_BYTES) as u64 {
            return Err(io::Error::other("what answers there is not torchrun's store"));
        }
        let mut value = vec![0; length as usize];
        self.waiting.read(stream, &mut value).map(|()| Some(value))
    }

    fn key(&self, key: &str) -> Vec<u8> {
        counted(format!("/rushlight/1/{}/{key}", self.token).as_bytes())
    }
}

fn counted(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}
