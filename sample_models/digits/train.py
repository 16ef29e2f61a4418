"""Makes the tutorial's model and tables, in the current folder: python train.py

It needs Keras 3, pandas and scikit-learn.
"""

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

table = load_digits(as_frame=True).frame.astype(int).rename(columns={"target": "digit"})
train, held_out = train_test_split(table, test_size=500, stratify=table["digit"], random_state=0)
train.to_csv("train.csv", index=False)
held_out.to_csv("held-out.csv", index=False)

# Three unlabelled rows: two held-out digits, and the negative of the first, which is like no training row.
new = held_out.drop(columns="digit").iloc[[0, 1, 0]].copy()
new.iloc[2] = 16 - new.iloc[2]
new.to_csv("new.csv", index=False)

x, y = train.drop(columns="digit").to_numpy() / 16, train["digit"].to_numpy()
keras.utils.set_random_seed(0)
model = keras.Sequential(
    [
        keras.Input((64,)),
        keras.layers.Dense(24, activation="relu", name="hidden"),
        keras.layers.Dense(10, activation="softmax", name="scores"),
    ]
)
optimizer = keras.optimizers.SGD(0.05, momentum=0.9)
model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x, y, batch_size=32, epochs=30, verbose=0)
model.save("digits.keras")
print("loss {:.4g}, accuracy {:.1%}".format(*model.evaluate(x, y, verbose=0)))
